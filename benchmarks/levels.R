# Fits the examples of lme4 and nlme by maximum likelihood. Each table goes to the folder that is
# named, with the columns id, time and y. The estimates are printed under pmnlme's names.
suppressMessages({library(lme4); library(nlme)})
folder <- commandArgs(TRUE)[1]
cat("data,quantity,value\n")
report <- function(name, table, fit, values) {
  write.csv(table, file.path(folder, paste0(name, ".csv")), row.names = FALSE)
  values <- c(loglik = as.numeric(logLik(fit)), se = sqrt(vcov(fit)[1, 1]), values)
  cat(sprintf('%s,"%s",%.10g\n', name, names(values), values), sep = "")
}
fixed <- function(fit) setNames(fixef(fit), c("a", "b")[seq_along(fixef(fit))])
sds <- function(fit, ...) setNames(as.data.frame(VarCorr(fit))$sdcor, c(..., "sigma_add"))

d <- transform(Pastes, id = sample, time = 0, y = strength)
m <- lmer(y ~ 1 + (1 | id) + (1 | batch), d, REML = FALSE)
report("Pastes", d, m, c(fixed(m), sds(m, "omega[a]", "omega[a | batch]")))

d <- transform(Penicillin, id = seq_along(plate), time = 0, y = diameter)
m <- lmer(y ~ 1 + (1 | plate) + (1 | sample), d, REML = FALSE)
report("Penicillin", d, m, c(fixed(m), sds(m, "omega[a | plate]", "omega[a | sample]")))

d <- transform(as.data.frame(Oats), id = paste(Block, Variety), time = nitro, y = yield)
m <- lmer(y ~ time + (1 | id) + (1 | Block), d, REML = FALSE)
report("Oats", d, m, c(fixed(m), sds(m, "omega[a]", "omega[a | Block]")))

d <- transform(as.data.frame(Pixel), id = paste(Dog, Side), time = day, y = pixel)
m <- lmer(y ~ time + (1 | id) + (time | Dog), d, REML = FALSE)
dog <- c("omega[a | Dog]", "omega[b | Dog]", "corr[b, a | Dog]")
report("Pixel", d, m, c(fixed(m), sds(m, "omega[a]", dog)))

d <- transform(as.data.frame(BodyWeight), id = Rat, time = Time, y = weight)
m <- lme(y ~ time, d, ~ time | id, correlation = corCAR1(form = ~time), method = "ML")
omega <- getVarCov(m)
report("BodyWeight", d, m, c(
  fixed(m), "omega[a]" = sqrt(omega[1, 1]), "omega[b]" = sqrt(omega[2, 2]),
  "corr[b, a]" = cov2cor(omega)[1, 2], sigma_add = m$sigma,
  autocorrelation_time = -1 / log(unname(coef(m$modelStruct$corStruct, FALSE)))
))
