task: write
dataset_path: json
dataset_kwargs:
  data_files:
    test: items.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Question: What colour is grass?\nAnswer: green\nQuestion: {{question}}\nAnswer:"
doc_to_target: " {{choices[answer]}}"
generation_kwargs:
  until: ["\n", "."]
  max_gen_toks: 6
  do_sample: false
metric_list:
  - metric: exact_match
