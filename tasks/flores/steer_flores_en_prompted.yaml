include: _flores_yaml
task: steer_flores_en_prompted
dataset_kwargs:
  language: en
  name: English
  sources: {de: German, es: Spanish, fr: French, ja: Japanese, zh: Chinese}
  prompted: true
