# The BISE paper's recipe on CivilComments, with BERT base. Needs the `text` extra.
preset: bise-paper-biased-mnist
rounds: 10
data: {name: civilcomments, max_tokens: 220}
model: {name: transformer, pretrained: google-bert/bert-base-uncased, init: default}
train: {optimizer: adamw, lr: 1e-5, batch_size: 16, schedule: linear}
bise:
  batch_size: 16
  max_rows: null
  weighting: group
  select: best
  finetune: {optimizer: adam, lr: 1e-5, batch_size: 16}
