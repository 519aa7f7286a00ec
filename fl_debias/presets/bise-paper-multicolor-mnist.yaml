# The BISE paper's recipe on Multi-Color MNIST, which has two biases.
preset: bise-paper-biased-mnist
rounds: 100
data: {name: multicolor-mnist, rho: 0.99, second_rho: 0.95, pixels: faint}
model: {name: mlp, init: default}
train: {optimizer: adam, lr: 1e-3, batch_size: 256, schedule: constant}
bise: {batch_size: 256, max_rows: null}
