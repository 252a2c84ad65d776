include: _flores_yaml
task: steer_flores_ar_prompted
dataset_kwargs: {language: ar, name: Arabic, prompted: true}
