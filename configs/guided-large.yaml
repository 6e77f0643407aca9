# A small critic steers a large model that was never trained, which takes more strength and more tokens to choose from:
#   valuetree decode --config guided-large --model openai-community/gpt2-large --critic runs/demo
# The mix is for the demo's three parts. With another critic, pass a --mix of its own.
decode:
  method: guided
  prompts: demo:test/negative
  ban_eos: true
  strength: 21
  branching: 200
  mix: [1.5, 0.3, 0.5]
