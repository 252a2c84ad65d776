# Every stage and method of the language study, on real FLORES and MLQA, small enough for two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16  # float32 is faster on a CPU without bfloat16 instructions

sae:
  train: {layers: [4, 6, 8, 12], sentences: 300}

side_effects: {limit: 30}

language:
  targets: [de, es, fr, ja, zh, en]
  find:
    # In a small SAE a language is spread over many features, so they steer best together.
    features: {sentences: 200, pooling: mean, against: [others, en], top: 0, combine: 64, strengths: 2}
    # The paper's single features. At their score alone they do nothing in this model.
    singles: {sentences: 200, pooling: median, top: 3, strengths: 3, label: sae_single}
    vectors: {methods: mean_diff, sentences: 200, layers: [4, 6, 8, 12], strengths: 1.5}
    vectors_from_english: {methods: mean_diff, sentences: 200, layers: [4, 6, 8, 12], against: en}
    neurons: {methods: neurons, sentences: 100}
  controls: [sae, mean_diff]
  generate:
    select_limit: 24
    test_limit: 60
  translate:
    methods: [sae, mean_diff, neurons]
    select_limit: 12
    test_limit: 30
    gen_kwargs: {max_gen_toks: 32}
    strengths: [0.5, 1, 1.5]
  mlqa:
    methods: [sae]
    select_limit: 8
    test_limit: 30
    gen_kwargs: {max_gen_toks: 16}
    objective: lang_acc  # this model gets too few answers right to choose by
