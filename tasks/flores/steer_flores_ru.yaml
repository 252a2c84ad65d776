include: _flores_yaml
task: steer_flores_ru
dataset_kwargs: {language: ru, name: Russian}
