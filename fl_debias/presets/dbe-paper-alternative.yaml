# DBE's other recipe, on Fashion-MNIST: batch 32, 5 epochs, momentum and the squared norm.
preset: dbe-paper-fashion-mnist
train: {lr: 0.01, momentum: 0.9, weight_decay: 1e-5, batch_size: 32, epochs: 5}
dbe: {distance: squared-norm, kappa: 0.1}
