# The DBE paper's recipe on Fashion-MNIST, under Dirichlet(0.1).
rounds: 2000
clients: 20
data: {name: fashion-mnist, validation: 0, test: 0.25}
partition: {kind: dirichlet, alpha: 0.1, pool: true}
model: {name: cnn}
train: {lr: 0.005, momentum: 0, batch_size: 10, epochs: 1, drop_last: true, clip: null}
dbe: {kappa: 50, momentum: 1, distance: mse, client_mean: running, consensus: once}
calibration: {enabled: false}
