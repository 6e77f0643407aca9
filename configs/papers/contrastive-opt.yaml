# contrastive-gpt2 with OPT-13B against OPT-125M. It needs a large GPU.
extends: contrastive-gpt2
compare:
  model: facebook/opt-13b
  amateur: facebook/opt-125m
  amateur_temperature: 1.0
  dtype: float16
