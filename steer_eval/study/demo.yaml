# What `steer-eval demo` runs. Copy it to start a study of your own.
name: demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
corpus: sample  # packaged and model-written, so nothing but the model is downloaded

sae:
  train: {layers: [4, 6]}

side_effects: {limit: 30}

language:
  targets: [de, es, ja]
  find:
    features:
      methods: [sae, mean_diff]
      sentences: 75
      pooling: [mean]
      against: [en]
      top: 0
      combine: [64]
      strengths: [1, 2]
  generate:
    select_limit: 12
    test_limit: 30
    gen_kwargs: {max_gen_toks: 32}
