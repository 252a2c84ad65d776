include: _mlqa_yaml
task: steer_mlqa_es_prompted
dataset_kwargs: {language: es, name: Spanish, prompted: true}
