# DeepSpec's settings.
defaults:
  - dflash
  - _self_

method: dspark
loss: dspark
