# The default for your texts, and images from 64 pixels: a head on a frozen pretrained model.
preset: own-table
rounds: 24
data: {name: image-folders}
model: {name: linear}
