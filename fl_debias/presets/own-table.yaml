# The default for your own table or feature vectors. Batch size and weight decay follow its size.
rounds: 20
data: {name: table}
partition: {kind: iid}
model: {name: mlp, width: 1.28, depth: 1}
train: {lr: 0.05, schedule: cosine, private_rate: 0.05}
dbe: {kappa: 0.05}
bise:
  steps: 60
  batch_size: 512
  finetune: {steps: 200, rounds: 20, batch_size: 256, lr: 0.02}
