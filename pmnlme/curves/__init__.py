"""Templates: closed forms, dosing histories and ODEs."""
