include: _flores_yaml
task: steer_flores_es_prompted
dataset_kwargs: {language: es, name: Spanish, prompted: true}
