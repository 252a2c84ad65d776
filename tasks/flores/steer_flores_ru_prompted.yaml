include: _flores_yaml
task: steer_flores_ru_prompted
dataset_kwargs: {language: ru, name: Russian, prompted: true}
