include: _flores_yaml
task: steer_flores_ar
dataset_kwargs: {language: ar, name: Arabic}
