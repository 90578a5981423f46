# Times the peers that are installed, with default settings, on two of the jobs in speed.py.
# Usage: Rscript benchmarks/peers.R pmnlme/data/datasets
folder <- commandArgs(TRUE)[1]
theo <- subset(read.csv(file.path(folder, "theophylline.csv")), Time > 0)
pheno <- read.csv(file.path(folder, "phenobarbital.csv"))

report <- function(peer, job, call) {
  if (!requireNamespace(peer, quietly = TRUE)) return(cat(peer, job, "not installed", NA, "\n", sep = "|"))
  suppressMessages(library(peer, character.only = TRUE))
  once <- function() system.time(capture.output(suppressMessages(call())))[["elapsed"]]
  cat(peer, job, once(), once(), "\n", sep = "|")
}

report("nlme", "theophylline", function() nlme(
  conc ~ SSfol(Dose, Time, lKe, lKa, lCl), theo, fixed = lKe + lKa + lCl ~ 1, groups = ~Subject,
  random = pdDiag(lKe + lKa + lCl ~ 1), start = c(-2.5, 0.5, -3.2)
))

report("nlmixr2", "theophylline", function() {
  model <- function() {
    ini({tka <- 0.4; tv <- -0.7; tcl <- -3; eta.ka ~ 0.5; eta.v ~ 0.1; eta.cl ~ 0.1; add <- 0.7})
    model({
      ka <- exp(tka + eta.ka); v <- exp(tv + eta.v); cl <- exp(tcl + eta.cl)
      linCmt() ~ add(add)
    })
  }
  doses <- unique(data.frame(ID = theo$Subject, TIME = 0, DV = NA, AMT = theo$Dose, EVID = 1))
  events <- rbind(doses, data.frame(ID = theo$Subject, TIME = theo$Time, DV = theo$conc, AMT = 0, EVID = 0))
  nlmixr2(model, events[order(events$ID, events$TIME), ], "saem", list(print = 0))
})

report("nlmixr2", "phenobarbital", function() {
  model <- function() {
    ini({tv <- 0.3; tcl <- -5; eta.v ~ 0.2; eta.cl ~ 0.2; add <- 3})
    model({v <- exp(tv + eta.v); cl <- exp(tcl + eta.cl); linCmt() ~ add(add)})
  }
  nlmixr2(model, pheno, "saem", list(print = 0))
})

report("saemix", "theophylline", function() {
  curve <- function(psi, id, x) {
    ka <- psi[id, 1]; V <- psi[id, 2]; k <- psi[id, 3] / V
    x[, 1] * ka / (V * (ka - k)) * (exp(-k * x[, 2]) - exp(-ka * x[, 2]))
  }
  start <- matrix(c(1.5, 0.5, 0.04), 1, dimnames = list(NULL, c("ka", "V", "CL")))
  data <- saemixData(theo, name.group = "Subject", name.predictors = c("Dose", "Time"), name.response = "conc")
  saemix(saemixModel(curve, psi0 = start, transform.par = c(1, 1, 1)), data, list(save = FALSE, save.graphs = FALSE))
})
