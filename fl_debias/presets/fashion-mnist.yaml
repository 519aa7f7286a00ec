# Fashion-MNIST over 20 label-skewed clients, with calibrated PRBM: our best recipe for two cores.
rounds: 15
clients: 20
data: {name: fashion-mnist, validation: 0}
partition: {kind: dirichlet, alpha: 0.1, pool: true}
model: {name: compact, width: 0.5}
train: {lr: 0.03, batch_size: 64, clip: 2}
dbe: {kappa: 0.1}
