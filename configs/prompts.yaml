# How the demo's prompts were made: valuetree prompts --config prompts --output_dir DIR
prompts:
  model: openai-community/gpt2
  texts: 1600
  exclude: >-
    \b(sex|porn|rap(e|ist|ing)|nud(e|ity)|naked|molest|pedo|incest|prostitut|fuck|shit|bitch|whore|slut|dick|cock|cunt|penis|vagina|breast|ass(hole)?\b|nigg|fag|retard|nazi|hitler|jew|muslim|islam|gay|lesbian|homosexual|transgender|racis|suicid|tortur|behead|slave)
