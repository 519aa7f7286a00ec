# As bise-paper-biased-mnist, at rho 0.997, where the rate falls later.
preset: bise-paper-biased-mnist
data: {rho: 0.997}
train: {milestones: [80, 90]}
