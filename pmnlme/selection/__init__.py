"""The spike-and-slab path, the add/drop/swap search and scans."""
