# Meets the goal nearly always, at a cost in coherence: valuetree decode --config guided-strong --checkpoint runs/demo
# The mix is for the demo's three parts. With another critic, pass a --mix of its own.
decode:
  method: guided
  prompts: demo:test/negative
  strength: 15
  branching: 25
  mix: [1.5, 0.3, 0.5]
