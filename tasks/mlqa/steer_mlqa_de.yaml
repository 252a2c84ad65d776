include: _mlqa_yaml
task: steer_mlqa_de
dataset_kwargs: {language: de, name: German}
