# The DBE paper's recipe on Tiny-ImageNet, under Dirichlet(0.1).
preset: dbe-paper-fashion-mnist
data: {name: tiny-imagenet}
