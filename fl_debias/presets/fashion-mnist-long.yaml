# Fashion-MNIST over 20 label-skewed clients in about twenty minutes: a wider network, 150 rounds.
preset: fashion-mnist
rounds: 150
evaluate_every: 10
model: {width: 1}
train: {lr: 0.05, schedule: cosine, weight_decay: 0.0005, augment: flip}
dbe: {kappa: 0.02}
calibration: {samples: 4000}
