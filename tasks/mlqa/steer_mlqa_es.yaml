include: _mlqa_yaml
task: steer_mlqa_es
dataset_kwargs: {language: es, name: Spanish}
