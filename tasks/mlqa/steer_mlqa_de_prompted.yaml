include: _mlqa_yaml
task: steer_mlqa_de_prompted
dataset_kwargs: {language: de, name: German, prompted: true}
