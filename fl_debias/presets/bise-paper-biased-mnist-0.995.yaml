# As bise-paper-biased-mnist, at rho 0.995.
preset: bise-paper-biased-mnist
data: {rho: 0.995}
