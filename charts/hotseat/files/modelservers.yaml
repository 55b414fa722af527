# Generated: python -m hotseat_spec.crd > crds/modelservers.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelservers.hotseat.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: hotseat.dev
  scope: Namespaced
  names:
    kind: ModelServer
    listKind: ModelServerList
    plural: modelservers
    singular: modelserver
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .status.model
    - name: Ready
      type: string
      jsonPath: .status.ready
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Placement
      type: string
      jsonPath: .status.placement
      priority: 1
    schema:
      openAPIV3Schema:
        description: Serves one or more models. Editing a model switches it inside the running pods.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The models, and how to serve them. Only model.source is required, or else a list of models.
            properties:
              model:
                description: The model to serve. Editing it switches the model in the running pods.
                properties:
                  source:
                    description: A Hugging Face model id, the path of a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER.
                    minLength: 1
                    type: string
                  revision:
                    description: The branch, tag or commit of a hub model. Unset means its main branch.
                    minLength: 1
                    type: string
                  aliases:
                    description: More names that requests may give as `model`.
                    items:
                      minLength: 1
                      type: string
                    type: array
                  tokenizer:
                    description: A source, written like the model's, whose tokenizer and chat template are used in place
                      of the model's own.
                    minLength: 1
                    type: string
                  chatTemplate:
                    description: A Jinja chat template, or the path of a file that holds one, in place of the model's
                      own. none serves the model with no chat.
                    minLength: 1
                    type: string
                  dtype:
                    description: 'The data type of the weights. auto means the checkpoint''s own, but 16 bits on a GPU.
                      Default: auto.'
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                  quantization:
                    description: 'int8 quantizes the weights as they load, which halves their memory. For a quantized
                      checkpoint, leave none. Default: none.'
                    enum:
                    - none
                    - int8
                    type: string
                  maxModelLen:
                    description: The context length, in tokens of prompt and output. Unset means the model's own, or less
                      if memory is short.
                    minimum: 2
                    type: integer
                  trustRemoteCode:
                    description: 'Run the Python code that comes with a model whose type `transformers` lacks. That code
                      can do anything. Default: false.'
                    type: boolean
                  allowPickle:
                    description: 'Load weights from pytorch_model.bin files, if there are no safetensors. Only tensors
                      are read from them. Default: false.'
                    type: boolean
                required:
                - source
                type: object
                x-kubernetes-validations:
                - rule: '!self.source.contains(''://'') || self.source.startsWith(''pvc://'') || self.source.startsWith(''s3://'')'
                  message: source must be a hub id, a path, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER, and not another
                    kind of URL
                - rule: '!self.source.contains(''://'') || self.source.matches(''://[^/]'')'
                  message: source must name a claim or a bucket after ://
                - rule: '!has(self.revision) || !(self.source.contains(''://'') || self.source.startsWith(''/''))'
                  message: only a model from the hub has a revision; to read another source again, change rollout.nonce
              models:
                description: 'In place of model: several models that share the replicas, each as {name, source}. The first
                  answers requests that name no model.'
                items:
                  description: One of several models. It has the fields of spec.model too. Editing it disturbs no other
                    entry.
                  properties:
                    source:
                      description: A Hugging Face model id, the path of a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER.
                      maxLength: 1024
                      minLength: 1
                      type: string
                    revision:
                      description: The branch, tag or commit of a hub model. Unset means its main branch.
                      minLength: 1
                      type: string
                    aliases:
                      description: More names that requests may give as `model`.
                      items:
                        minLength: 1
                        type: string
                      type: array
                    tokenizer:
                      description: A source, written like the model's, whose tokenizer and chat template are used in place
                        of the model's own.
                      minLength: 1
                      type: string
                    chatTemplate:
                      description: A Jinja chat template, or the path of a file that holds one, in place of the model's
                        own. none serves the model with no chat.
                      minLength: 1
                      type: string
                    dtype:
                      description: 'The data type of the weights. auto means the checkpoint''s own, but 16 bits on a GPU.
                        Default: auto.'
                      enum:
                      - auto
                      - bfloat16
                      - float16
                      - float32
                      type: string
                    quantization:
                      description: 'int8 quantizes the weights as they load, which halves their memory. For a quantized
                        checkpoint, leave none. Default: none.'
                      enum:
                      - none
                      - int8
                      type: string
                    maxModelLen:
                      description: The context length, in tokens of prompt and output. Unset means the model's own, or
                        less if memory is short.
                      minimum: 2
                      type: integer
                    trustRemoteCode:
                      description: 'Run the Python code that comes with a model whose type `transformers` lacks. That
                        code can do anything. Default: false.'
                      type: boolean
                    allowPickle:
                      description: 'Load weights from pytorch_model.bin files, if there are no safetensors. Only tensors
                        are read from them. Default: false.'
                      type: boolean
                    name:
                      description: What requests give as `model`.
                      maxLength: 256
                      minLength: 1
                      type: string
                    adapters:
                      description: This model's LoRA adapters and soft prompts, each as {name, source}.
                      items:
                        description: A LoRA adapter or a soft prompt, as PEFT saves them.
                        properties:
                          name:
                            description: What requests give as `model` to use the adapter.
                            maxLength: 256
                            minLength: 1
                            type: string
                          source:
                            description: A Hugging Face id, the path of a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER.
                            minLength: 1
                            type: string
                          revision:
                            description: The branch, tag or commit of an adapter on the hub. Unset means its main branch.
                            minLength: 1
                            type: string
                          nonce:
                            description: Any text. Changing it reads the source again, without reloading the model.
                            minLength: 1
                            type: string
                        required:
                        - name
                        - source
                        type: object
                      type: array
                      x-kubernetes-list-map-keys:
                      - name
                      x-kubernetes-list-type: map
                    engine:
                      description: Fields that replace those of spec.engine for this model.
                      properties:
                        device:
                          description: 'Where the model runs. auto takes a GPU if there is one. Default: auto.'
                          enum:
                          - auto
                          - cpu
                          - cuda
                          type: string
                        backend:
                          description: 'The kernel back end. auto means cpu on a CPU and triton on a GPU; reference is
                            plain PyTorch, and slow. Default: auto.'
                          enum:
                          - auto
                          - cpu
                          - triton
                          - reference
                          type: string
                        maxNumSeqs:
                          description: 'The most sequences that run at once. Others wait in the queue. Default: 256.'
                          minimum: 1
                          type: integer
                        maxNumBatchedTokens:
                          description: The most tokens in one step; longer prompts are prefilled in chunks. Unset means
                            512 on a CPU and 8192 on a GPU.
                          minimum: 1
                          type: integer
                        kvCacheMemoryBytes:
                          description: The size of the KV cache, such as 4Gi. Unset means up to 2Gi on a CPU, and what
                            the weights leave on a GPU. With spec.models it means about the weights' size, or more if
                            the context needs it.
                          anyOf:
                          - type: integer
                          - type: string
                          pattern: ^([0-9]+(?:\.[0-9]+)?)(Ki|Mi|Gi|Ti|k|M|G|T)?$
                          x-kubernetes-int-or-string: true
                        gpuMemoryUtilization:
                          description: 'The fraction of the GPU''s memory to use for weights, activations and KV cache
                            together. With spec.models, a value that is set is this model''s share, and its KV cache fills
                            it. Default: 0.9.'
                          exclusiveMinimum: true
                          maximum: 1
                          type: number
                          minimum: 0
                        tensorParallelSize:
                          description: 'The number of GPUs across which each layer is sharded. On a CPU they are processes.
                            Default: 1.'
                          maximum: 64
                          minimum: 1
                          type: integer
                        pipelineParallelSize:
                          description: 'The number of pipeline stages, each of tensorParallelSize GPUs. More stages add
                            memory, not speed. Default: 1.'
                          maximum: 64
                          minimum: 1
                          type: integer
                        enforceEager:
                          description: 'Launch every kernel from Python, with no CUDA graphs and no replay. Steps are
                            slower, and loading is faster. Default: false.'
                          type: boolean
                        torchCompile:
                          description: 'Use torch.compile for a model that runs on the `transformers` back end. Default:
                            false.'
                          type: boolean
                        speculativeTokens:
                          description: The most draft tokens in a step of speculative decoding, which proposes them by
                            n-gram lookup while few requests run. 0 turns it off. Unset means 5 on the cpu back end, where
                            it changes no bit of the output, and 0 on others.
                          maximum: 15
                          minimum: 0
                          type: integer
                        cpuThreads:
                          description: Threads that run the model on a CPU. Unset means the physical cores, within the
                            container's CPU limit.
                          maximum: 1024
                          minimum: 1
                          type: integer
                      type: object
                      x-kubernetes-validations:
                      - rule: '!has(self.device) || !has(self.backend) || self.device != ''cuda'' || self.backend != ''cpu'''
                        message: the cpu back end cannot run on the device cuda
                    checks:
                      description: Chats or prompts that this model must answer as expected, written like rollout.checks.
                      items:
                        description: A conversation or a prompt that a new model must answer well before it gets traffic.
                        properties:
                          messages:
                            description: A conversation to answer greedily through the chat route, each message as {role,
                              content}.
                            items:
                              description: One message of a check's conversation.
                              properties:
                                role:
                                  description: Who speaks.
                                  enum:
                                  - system
                                  - developer
                                  - user
                                  - assistant
                                  type: string
                                content:
                                  description: The message's text.
                                  type: string
                              required:
                              - role
                              - content
                              type: object
                            minItems: 1
                            type: array
                          prompt:
                            description: 'In place of messages: text to complete greedily, with no chat template, to embed,
                              or a reranker''s query.'
                            minLength: 1
                            type: string
                          expect:
                            description: A regular expression that must be found in the answer's content, or in the completion.
                            type: string
                          tools:
                            description: 'With messages: the tools that the model may call, each as {type: function, function:
                              {name, description, parameters}}.'
                            items:
                              description: A tool, as OpenAI's API takes it.
                              properties:
                                type:
                                  description: 'The kind of tool. Default: function.'
                                  type: string
                                  enum:
                                  - function
                                function:
                                  description: A function that the model may call.
                                  properties:
                                    name:
                                      description: The name to call it by.
                                      maxLength: 256
                                      minLength: 1
                                      type: string
                                    description:
                                      description: What it does, for the model to read.
                                      type: string
                                    parameters:
                                      description: The JSON schema of its arguments.
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                    strict:
                                      description: 'As in OpenAI''s API. Default: false.'
                                      type: boolean
                                  required:
                                  - name
                                  type: object
                              required:
                              - function
                              type: object
                            minItems: 1
                            type: array
                          expectCall:
                            description: 'With tools: a call that the answer must make, as {name, arguments}. It may have
                              more arguments than these.'
                            properties:
                              name:
                                description: The function's name.
                                minLength: 1
                                type: string
                              arguments:
                                description: Arguments that the call must have, with these very values. It may have others
                                  too.
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                            required:
                            - name
                            type: object
                          maxTokens:
                            description: 'The most tokens to generate, reasoning included. Default: 32.'
                            minimum: 1
                            type: integer
                          adapter:
                            description: The name of an adapter to answer with.
                            minLength: 1
                            type: string
                          near:
                            description: 'For an embedding model or a reranker, in place of expect: a text that must suit
                              the prompt better than `far`.'
                            minLength: 1
                            type: string
                          far:
                            description: The text that must have the lower cosine similarity to the prompt, or a reranker's
                              lower score.
                            minLength: 1
                            type: string
                        type: object
                        x-kubernetes-validations:
                        - rule: has(self.messages) != has(self.prompt)
                          message: needs either messages or a prompt, and not both
                        - rule: has(self.messages) || !(has(self.tools) || has(self.expectCall))
                          message: tools and expectCall need messages in place of the prompt
                        - rule: has(self.prompt) || !(has(self.near) || has(self.far))
                          message: near and far are for an embedding model or a reranker, and need a prompt, not messages
                        - rule: '!has(self.messages) || has(self.expect) || has(self.expectCall)'
                          message: messages need expect or expectCall
                      maxItems: 64
                      type: array
                    pinned:
                      description: 'Keep the model loaded in every replica. It is never parked. Default: false.'
                      type: boolean
                    nonce:
                      description: Any text. Changing it makes a new revision of this model, so its source is resolved
                        and read again.
                      minLength: 1
                      type: string
                    allowEmbeddingChange:
                      description: 'Allow a switch of this model to one that gives different vectors. Existing indexes
                        must then be rebuilt. Default: false.'
                      type: boolean
                  required:
                  - source
                  - name
                  type: object
                  x-kubernetes-validations:
                  - rule: '!self.source.contains(''://'') || self.source.startsWith(''pvc://'') || self.source.startsWith(''s3://'')'
                    message: source must be a hub id, a path, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER, and not another
                      kind of URL
                  - rule: '!self.source.contains(''://'') || self.source.matches(''://[^/]'')'
                    message: source must name a claim or a bucket after ://
                  - rule: '!has(self.revision) || !(self.source.contains(''://'') || self.source.startsWith(''/''))'
                    message: only a model from the hub has a revision; to read another source again, change rollout.nonce
                maxItems: 256
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              adapters:
                description: LoRA adapters and soft prompts, each as {name, source}. Editing them does not reload the
                  model.
                items:
                  description: A LoRA adapter or a soft prompt, as PEFT saves them.
                  properties:
                    name:
                      description: What requests give as `model` to use the adapter.
                      maxLength: 256
                      minLength: 1
                      type: string
                    source:
                      description: A Hugging Face id, the path of a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER.
                      minLength: 1
                      type: string
                    revision:
                      description: The branch, tag or commit of an adapter on the hub. Unset means its main branch.
                      minLength: 1
                      type: string
                    nonce:
                      description: Any text. Changing it reads the source again, without reloading the model.
                      minLength: 1
                      type: string
                  required:
                  - name
                  - source
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              engine:
                description: How the model runs. Editing it reloads the model in the running pods.
                properties:
                  device:
                    description: 'Where the model runs. auto takes a GPU if there is one. Default: auto.'
                    enum:
                    - auto
                    - cpu
                    - cuda
                    type: string
                  backend:
                    description: 'The kernel back end. auto means cpu on a CPU and triton on a GPU; reference is plain
                      PyTorch, and slow. Default: auto.'
                    enum:
                    - auto
                    - cpu
                    - triton
                    - reference
                    type: string
                  maxNumSeqs:
                    description: 'The most sequences that run at once. Others wait in the queue. Default: 256.'
                    minimum: 1
                    type: integer
                  maxNumBatchedTokens:
                    description: The most tokens in one step; longer prompts are prefilled in chunks. Unset means 512
                      on a CPU and 8192 on a GPU.
                    minimum: 1
                    type: integer
                  kvCacheMemoryBytes:
                    description: The size of the KV cache, such as 4Gi. Unset means up to 2Gi on a CPU, and what the weights
                      leave on a GPU. With spec.models it means about the weights' size, or more if the context needs
                      it.
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(Ki|Mi|Gi|Ti|k|M|G|T)?$
                    x-kubernetes-int-or-string: true
                  gpuMemoryUtilization:
                    description: 'The fraction of the GPU''s memory to use for weights, activations and KV cache together.
                      With spec.models, a value that is set is this model''s share, and its KV cache fills it. Default:
                      0.9.'
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                  tensorParallelSize:
                    description: 'The number of GPUs across which each layer is sharded. On a CPU they are processes.
                      Default: 1.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  pipelineParallelSize:
                    description: 'The number of pipeline stages, each of tensorParallelSize GPUs. More stages add memory,
                      not speed. Default: 1.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  enforceEager:
                    description: 'Launch every kernel from Python, with no CUDA graphs and no replay. Steps are slower,
                      and loading is faster. Default: false.'
                    type: boolean
                  torchCompile:
                    description: 'Use torch.compile for a model that runs on the `transformers` back end. Default: false.'
                    type: boolean
                  speculativeTokens:
                    description: The most draft tokens in a step of speculative decoding, which proposes them by n-gram
                      lookup while few requests run. 0 turns it off. Unset means 5 on the cpu back end, where it changes
                      no bit of the output, and 0 on others.
                    maximum: 15
                    minimum: 0
                    type: integer
                  cpuThreads:
                    description: Threads that run the model on a CPU. Unset means the physical cores, within the container's
                      CPU limit.
                    maximum: 1024
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.device) || !has(self.backend) || self.device != ''cuda'' || self.backend != ''cpu'''
                  message: the cpu back end cannot run on the device cuda
              rollout:
                description: How a switch from one model to the next is carried out.
                properties:
                  strategy:
                    description: 'Overlap loads the new model beside the old. Replace unloads the old one first, and holds
                      requests meanwhile. Auto overlaps if both fit in memory. Default: Auto.'
                    enum:
                    - Auto
                    - Overlap
                    - Replace
                    type: string
                  checks:
                    description: Chats or prompts that a new model must answer as expected. If it fails one, the last
                      good model serves.
                    items:
                      description: A conversation or a prompt that a new model must answer well before it gets traffic.
                      properties:
                        messages:
                          description: A conversation to answer greedily through the chat route, each message as {role,
                            content}.
                          items:
                            description: One message of a check's conversation.
                            properties:
                              role:
                                description: Who speaks.
                                enum:
                                - system
                                - developer
                                - user
                                - assistant
                                type: string
                              content:
                                description: The message's text.
                                type: string
                            required:
                            - role
                            - content
                            type: object
                          minItems: 1
                          type: array
                        prompt:
                          description: 'In place of messages: text to complete greedily, with no chat template, to embed,
                            or a reranker''s query.'
                          minLength: 1
                          type: string
                        expect:
                          description: A regular expression that must be found in the answer's content, or in the completion.
                          type: string
                        tools:
                          description: 'With messages: the tools that the model may call, each as {type: function, function:
                            {name, description, parameters}}.'
                          items:
                            description: A tool, as OpenAI's API takes it.
                            properties:
                              type:
                                description: 'The kind of tool. Default: function.'
                                type: string
                                enum:
                                - function
                              function:
                                description: A function that the model may call.
                                properties:
                                  name:
                                    description: The name to call it by.
                                    maxLength: 256
                                    minLength: 1
                                    type: string
                                  description:
                                    description: What it does, for the model to read.
                                    type: string
                                  parameters:
                                    description: The JSON schema of its arguments.
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  strict:
                                    description: 'As in OpenAI''s API. Default: false.'
                                    type: boolean
                                required:
                                - name
                                type: object
                            required:
                            - function
                            type: object
                          minItems: 1
                          type: array
                        expectCall:
                          description: 'With tools: a call that the answer must make, as {name, arguments}. It may have
                            more arguments than these.'
                          properties:
                            name:
                              description: The function's name.
                              minLength: 1
                              type: string
                            arguments:
                              description: Arguments that the call must have, with these very values. It may have others
                                too.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          required:
                          - name
                          type: object
                        maxTokens:
                          description: 'The most tokens to generate, reasoning included. Default: 32.'
                          minimum: 1
                          type: integer
                        adapter:
                          description: The name of an adapter to answer with.
                          minLength: 1
                          type: string
                        near:
                          description: 'For an embedding model or a reranker, in place of expect: a text that must suit
                            the prompt better than `far`.'
                          minLength: 1
                          type: string
                        far:
                          description: The text that must have the lower cosine similarity to the prompt, or a reranker's
                            lower score.
                          minLength: 1
                          type: string
                      type: object
                      x-kubernetes-validations:
                      - rule: has(self.messages) != has(self.prompt)
                        message: needs either messages or a prompt, and not both
                      - rule: has(self.messages) || !(has(self.tools) || has(self.expectCall))
                        message: tools and expectCall need messages in place of the prompt
                      - rule: has(self.prompt) || !(has(self.near) || has(self.far))
                        message: near and far are for an embedding model or a reranker, and need a prompt, not messages
                      - rule: '!has(self.messages) || has(self.expect) || has(self.expectCall)'
                        message: messages need expect or expectCall
                    type: array
                  drainTimeout:
                    description: 'How long running requests get to finish when their model is unloaded, before they end
                      with an error. Default: 120.'
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                  holdTimeout:
                    description: 'How long a request may be held while a model is replaced, before it is answered with
                      503. Default: 300.'
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                  maxHeldRequests:
                    description: 'The most requests that are held at once. Further ones are answered with 503. Default:
                      1024.'
                    minimum: 0
                    type: integer
                  loadTimeout:
                    description: 'How long loading, warm-up and checks may take before the model counts as failed. Downloading
                      is not counted. Default: 900.'
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                  nonce:
                    description: Any text. Changing it makes a new revision of the same model, so the source is resolved
                      and read again.
                    minLength: 1
                    type: string
                  allowEmbeddingChange:
                    description: 'Allow a switch to an embedding model that gives different vectors. Existing indexes
                      must then be rebuilt. Default: false.'
                    type: boolean
                  maxUnavailable:
                    description: 'How many replicas may be switching or down at once, as a number or a percentage such
                      as 25%. The first replica always switches alone. Default: 1.'
                    anyOf:
                    - type: integer
                    - type: string
                    minimum: 1
                    pattern: ^([1-9][0-9]?|100)%$
                    x-kubernetes-int-or-string: true
                  partition:
                    description: Stop once this many replicas serve the new model, until the partition is raised or unset.
                    minimum: 0
                    type: integer
                  paused:
                    description: 'Start no further switch and replace no further pod. A failure is still rolled back.
                      Default: false.'
                    type: boolean
                  switchTimeout:
                    description: 'How long one pod''s whole switch may take, download included, before the model counts
                      as failed. It starts afresh with each retry after a transient fault. Default: 3600.'
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                type: object
              server:
                description: The HTTP server. Edits apply with no reload.
                properties:
                  samplingDefaults:
                    description: 'Defaults for requests, such as {"temperature": 0.7}.'
                    properties:
                      temperature:
                        description: 0 is greedy.
                        maximum: 100
                        minimum: 0
                        type: number
                      topK:
                        description: Sample from this many of the likeliest tokens. 0 keeps all.
                        exclusiveMaximum: true
                        minimum: -1
                        type: integer
                        maximum: 2147483648
                      topP:
                        description: Sample from the fewest tokens whose probabilities add up to this.
                        maximum: 1
                        minimum: 0
                        type: number
                      minP:
                        description: Drop tokens whose probability is below this fraction of the likeliest token's.
                        maximum: 1
                        minimum: 0
                        type: number
                      repetitionPenalty:
                        description: Above 1 it discourages tokens of the prompt and the output.
                        maximum: 100
                        minimum: 0.01
                        type: number
                      presencePenalty:
                        description: Subtracted once from the logit of each token that is in the output.
                        maximum: 100
                        minimum: -100
                        type: number
                      frequencyPenalty:
                        description: Subtracted from a token's logit for each time that the token is in the output.
                        maximum: 100
                        minimum: -100
                        type: number
                      maxNewTokens:
                        description: The default of max_tokens.
                        exclusiveMaximum: true
                        minimum: 1
                        type: integer
                        maximum: 2147483648
                    type: object
                  generationConfig:
                    description: 'auto takes further defaults from the model''s generation_config.json. Default: auto.'
                    enum:
                    - auto
                    - none
                    type: string
                  maxLength:
                    description: 'The default output length of a KoboldAI request, in tokens. KoboldAI clients are also
                      told to ask for it. Default: 256.'
                    minimum: 1
                    type: integer
                  responseRole:
                    description: 'The role of a chat''s answer. Default: assistant.'
                    minLength: 1
                    type: string
                  toolCallParser:
                    description: 'How the model writes tool calls, by vLLM''s name for the format. auto finds that out
                      from the chat template. Default: auto.'
                    enum:
                    - auto
                    - deepseek_v3
                    - deepseek_v31
                    - gemma4
                    - glm45
                    - glm47
                    - granite
                    - granite4
                    - hermes
                    - kimi_k2
                    - llama3_json
                    - llama4_json
                    - llama4_pythonic
                    - minimax_m2
                    - mistral
                    - openai
                    - phi4_mini_json
                    - pythonic
                    - qwen3_coder
                    - qwen3_xml
                    type: string
                  reasoningParser:
                    description: 'How the model marks its reasoning, by vLLM''s name for the format. auto finds that out
                      from the chat template, and none leaves the reasoning in the content. Default: auto.'
                    enum:
                    - auto
                    - none
                    - deepseek_r1
                    - deepseek_v3
                    - gemma4
                    - glm45
                    - kimi_k2
                    - minimax_m2
                    - mistral
                    - nemotron_v3
                    - openai_gptoss
                    - qwen3
                    type: string
                  trustRequestChatTemplate:
                    description: 'Let a request bring its own chat template. A template is a program, which can take any
                      time and memory. Default: false.'
                    type: boolean
                  allowSpecialTokens:
                    description: 'Read a control token''s text in a user''s or a tool''s message as that token. Whoever
                      writes such a message can then forge others. Default: false.'
                    type: boolean
                  maxTokensIsCeiling:
                    description: 'Lower a request''s max_tokens to what its prompt leaves of the context, and do not refuse
                      the request. The Messages API always does. Default: false.'
                    type: boolean
                  responseStoreSize:
                    description: 'The memory for responses that later requests may continue, such as 1Gi. The oldest are
                      forgotten first. Default: 268435456.'
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(Ki|Mi|Gi|Ti|k|M|G|T)?$
                    x-kubernetes-int-or-string: true
                  returnTokensAsTokenIds:
                    description: 'Name tokens in logprobs as token_id:N, unless a request says otherwise. Default: false.'
                    type: boolean
                  maxWaitingRequests:
                    description: 'The most sequences that wait, beyond the engine''s maxNumSeqs. A request that would
                      have more ahead of it is answered with 429. Default: 2048.'
                    minimum: 0
                    type: integer
                  sendTimeout:
                    description: 'An answer is ended when its client has read nothing for this long. 0 means never. Default:
                      30.'
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                  stepTimeout:
                    description: An engine that has work and finishes no step for this long is ended and replaced. 0 means
                      never. Unset means a limit that is short for an engine that is stopped or deadlocked, and long for
                      one that computes or compiles.
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                  allowedOrigins:
                    description: The web origins that may call the API. Pages of other origins get 403 for all but GET,
                      HEAD and OPTIONS.
                    items:
                      type: string
                    type: array
                  allowedMethods:
                    description: The HTTP methods that those origins may use.
                    items:
                      type: string
                    type: array
                  allowedHeaders:
                    description: The headers that those origins may send.
                    items:
                      type: string
                    type: array
                  allowCredentials:
                    description: 'Let those origins send cookies and client certificates. Default: false.'
                    type: boolean
                  rootPath:
                    description: The prefix under which a proxy exposes this server, such as /llm. Routes answer with
                      and without it.
                    pattern: ^/
                    type: string
                  noUi:
                    description: 'Serve no page at /. Default: false.'
                    type: boolean
                  uiFile:
                    description: The path of an .html file to serve at / in place of Hotseat's page, such as your copy
                      of KoboldAI Lite. Anyone may read it, with no key.
                    pattern: '[.]html?$'
                    type: string
                  metricLabels:
                    description: Labels that clients may set on the metrics of their requests.
                    items:
                      pattern: ^[a-zA-Z][a-zA-Z0-9_]*$
                      type: string
                    maxItems: 8
                    type: array
                  metricLabelsHeader:
                    description: 'The header that has the values of metricLabels, as a JSON object. Default: x-custom-labels.'
                    pattern: ^[a-zA-Z0-9_-]+$
                    type: string
                  disableLogRequests:
                    description: 'Do not log a line for each request. Default: false.'
                    type: boolean
                  requestLogFormat:
                    description: 'The format of a request''s log line. Default: text.'
                    enum:
                    - text
                    - json
                    type: string
                  logPrompts:
                    description: 'Add the prompt to a request''s log line. Default: false.'
                    type: boolean
                  maxLogLen:
                    description: 'The most characters of a prompt that are logged. Default: 1000.'
                    exclusiveMaximum: true
                    minimum: 0
                    type: integer
                    maximum: 2147483648
                  disableLogStats:
                    description: 'Do not log a throughput line every 10 seconds under load. Default: false.'
                    type: boolean
                  otlpTracesEndpoint:
                    description: Send a span for each request to this OTLP/HTTP URL, such as http://collector:4318/v1/traces.
                    type: string
                    pattern: ^https?://[^/ ]
                  timeoutKeepAlive:
                    description: 'How long an idle connection is kept. Make it longer than a proxy''s idle timeout, which
                      is often 60 s. Default: 75.'
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                  maxConnectionAge:
                    description: 'A connection older than this is closed after its next response, so that new replicas
                      get their share. Default: 120.'
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                type: object
              sharing:
                description: How models share a replica. Edits apply with no reload.
                properties:
                  idleTimeout:
                    description: Park a model that has had no request for this long. Unset means only when another model
                      needs its memory.
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                  hostMemory:
                    description: The most host memory for parked models, such as 64Gi. Past it, the least recently used
                      is unloaded. Unset means what the container's memory leaves.
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(Ki|Mi|Gi|Ti|k|M|G|T)?$
                    x-kubernetes-int-or-string: true
                type: object
              router:
                description: The router sends each request to the best replica. It runs if this, models or scaleToZero
                  is set.
                properties:
                  replicas:
                    description: 'The number of router pods. Default: 2.'
                    minimum: 1
                    type: integer
                  resources:
                    description: The router container's requests and limits, in place of the defaults.
                    properties:
                      requests:
                        description: What the scheduler sets aside for the container.
                        type: object
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                      limits:
                        description: The most that the container may use, and its GPUs.
                        type: object
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                    type: object
                type: object
              scaleToZero:
                description: Removes the server pods while no request comes. The router holds the next request until a
                  pod has started.
                properties:
                  after:
                    description: How long after the last request the pods go, such as 30m.
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)?$
                    x-kubernetes-int-or-string: true
                required:
                - after
                type: object
              cache:
                description: Where downloaded models are kept.
                properties:
                  size:
                    description: The most disk space for downloads, such as 200Gi. Unused models are evicted first. Unset
                      means what the disk and the pod's limit on ephemeral-storage have room for.
                    anyOf:
                    - type: integer
                    - type: string
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(Ki|Mi|Gi|Ti|k|M|G|T)?$
                    x-kubernetes-int-or-string: true
                  claimName:
                    description: A PersistentVolumeClaim (PVC) for the cache, which pods may share. Unset means an emptyDir.
                      Editing it replaces the pods.
                    minLength: 1
                    type: string
                type: object
              auth:
                description: Who may call the API.
                properties:
                  secretName:
                    description: A Secret whose values are the API keys, one to a line. Changes to the Secret apply with
                      no restart, but naming another replaces the pods. Unset means that no key is needed.
                    minLength: 1
                    type: string
                type: object
              credentials:
                description: How the pods authenticate to a model's source. Editing it replaces the pods.
                properties:
                  secretName:
                    description: 'A Secret whose entries become environment variables: HF_TOKEN for the hub, or AWS_ACCESS_KEY_ID
                      and AWS_SECRET_ACCESS_KEY for S3.'
                    minLength: 1
                    type: string
                type: object
              replicas:
                description: 'The number of pods. Default: 1.'
                minimum: 0
                type: integer
                default: 1
              resources:
                description: The container's requests and limits. With no nvidia.com/gpu among them, the model runs on
                  the CPU.
                properties:
                  requests:
                    description: What the scheduler sets aside for the container.
                    type: object
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                  limits:
                    description: The most that the container may use, and its GPUs.
                    type: object
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                type: object
              image:
                description: The server image, in place of the chart's.
                minLength: 1
                type: string
              pod:
                description: Additions to the pods, with the meaning that they have in a Pod. Editing them replaces the
                  pods.
                properties:
                  nodeSelector:
                    description: Labels that a node must have.
                    type: object
                    additionalProperties:
                      type: string
                  tolerations:
                    description: Taints that the pods tolerate.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  affinity:
                    description: Scheduling constraints.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  env:
                    description: Environment variables of the server's container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumes:
                    description: More volumes.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumeMounts:
                    description: Where those volumes appear in the server's container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  imagePullSecrets:
                    description: 'Secrets for pulling the image, each as {name: NAME}.'
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  runtimeClassName:
                    description: The container runtime's class, such as nvidia.
                    minLength: 1
                    type: string
                  priorityClassName:
                    description: The pods' PriorityClass.
                    minLength: 1
                    type: string
                  serviceAccountName:
                    description: The pods' service account, as for a cloud's workload identity. Its API token is not mounted.
                    minLength: 1
                    type: string
                  labels:
                    description: More labels for the pods.
                    type: object
                    additionalProperties:
                      type: string
                  annotations:
                    description: More annotations for the pods.
                    type: object
                    additionalProperties:
                      type: string
                  securityContext:
                    description: Fields of the pods' security context, such as runAsUser or fsGroup, on top of the restricted
                      defaults.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
            type: object
            x-kubernetes-validations:
            - rule: has(self.model) != has(self.models)
              message: needs either model or models, and not both
            - rule: '!has(self.models) || ((!has(self.adapters) || size(self.adapters) == 0) && (!has(self.rollout) ||
                !has(self.rollout.checks) || size(self.rollout.checks) == 0))'
              message: with models, adapters and checks belong in a model's entry
            - rule: '!has(self.auth) || !has(self.auth.secretName) || !has(self.credentials) || !has(self.credentials.secretName)
                || self.auth.secretName != self.credentials.secretName'
              message: auth and credentials need separate Secrets, since every value in the first is an API key
          status:
            description: What the operator last saw.
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes; -1 until the operator has seen the
                  spec.
                type: integer
              phase:
                description: Switching changes the model in running pods, and Updating replaces the pods. Paused means
                  that rollout.paused or rollout.partition holds the rest back.
                enum:
                - Starting
                - Switching
                - Updating
                - Paused
                - Ready
                - Stalled
                type: string
              conditions:
                description: 'Ready: the wanted revision serves on all replicas. Reconciling: it is on its way. Stalled:
                  it needs help. Available: some model answers, or would be started by a request.'
                items:
                  description: One fact about the ModelServer.
                  properties:
                    type:
                      description: Ready, Reconciling, Stalled or Available.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one CamelCase word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that the condition describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              model:
                description: The source of the model that answers, or of the wanted one while none does. With a list,
                  the first names and the number of models in each state.
                type: string
              models:
                description: The entries of spec.models.
                items:
                  description: One entry of spec.models.
                  properties:
                    name:
                      description: The entry's name.
                      type: string
                    phase:
                      description: How far the entry's own rollout is. Ready means that the wanted revision has passed,
                        even if it is parked.
                      enum:
                      - Starting
                      - Switching
                      - Updating
                      - Paused
                      - Ready
                      - Stalled
                      type: string
                    reason:
                      description: Why the entry is Stalled, in one CamelCase word.
                      type: string
                    message:
                      description: Why the entry is Stalled, in a sentence.
                      type: string
                    state:
                      description: The first of Loaded, Parked, Loading, Failed and Unloaded that holds in some pod. Others
                        may be added.
                      type: string
                    revision:
                      description: The id of the last good revision.
                      type: string
                    source:
                      description: The source of the last good revision, or of the wanted one while there is none.
                      type: string
                    loaded:
                      description: The first eight pods where the model is loaded.
                      items:
                        type: string
                      type: array
                    parked:
                      description: The first eight pods where the model is parked.
                      items:
                        type: string
                      type: array
                    loadedReplicas:
                      description: The number of pods where the model is loaded.
                      type: integer
                    parkedReplicas:
                      description: The number of pods where the model is parked.
                      type: integer
                    home:
                      description: The pod that loads the model with no request, and that tries a new revision first.
                      type: string
                    progress:
                      description: The progress of that pod's download, in steps of 10%.
                      type: string
                    pinned:
                      description: The entry's `pinned`, for a return to the list after a change to spec.model has failed.
                      type: boolean
                    wanted:
                      description: The revision that the entry asks for.
                      properties:
                        id:
                          type: string
                        source:
                          type: string
                        commit:
                          description: The hub commit that the source resolved to.
                          type: string
                        adapterCommits:
                          description: The commit of each adapter that was downloaded, by the adapter's name.
                          type: object
                          additionalProperties:
                            type: string
                      required:
                      - id
                      - source
                      type: object
                    lastGood:
                      description: The revision that last passed, and that the pods return to after a failure.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    previous:
                      description: The source and aliases of the revision that was good before lastGood. The aliases still
                        answer.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    vectorSpace:
                      description: A fingerprint of the last good embedding model. A switch to another needs allowEmbeddingChange.
                      type: string
                    capabilities:
                      description: What the last good revision offers, such as chat.
                      items:
                        type: string
                      type: array
                    isBroken:
                      description: The last good revision no longer loads on the last good pod template, so no new template
                        is blamed for that.
                      type: boolean
                    failure:
                      description: Why the wanted revision was given up. An edit of the entry, or of a setting that it
                        inherits, clears it.
                      properties:
                        revision:
                          description: None if the request to switch could not even be read.
                          type: string
                        attempt:
                          type: integer
                        reason:
                          description: One CamelCase word, such as ModelNotFound, BadWeights or CheckFailed.
                          type: string
                        message:
                          description: The cause, in a sentence for the user.
                          type: string
                        transient:
                          description: The fault may go away, as when the hub is unreachable, so the server keeps trying
                            by itself.
                          type: boolean
                      required:
                      - reason
                      - message
                      type: object
                    attempt:
                      description: Goes up with each such edit and each failure.
                      type: integer
                    specHash:
                      description: A hash of what the current attempt asks for, by which the next edit is noticed.
                      type: string
                    switches:
                      description: The first few pods that are switching to the revision.
                      items:
                        description: A pod's move to a revision of one model, while it lasts.
                        properties:
                          pod:
                            description: The pod's name.
                            type: string
                          since:
                            description: When the switch was assigned or began, or the pod last ended another. rollout.switchTimeout
                              counts from here.
                            format: date-time
                            type: string
                          deaths:
                            description: How often the container had exited by then.
                            type: integer
                          hasBegun:
                            description: The pod has been seen to fetch or load the model, which no longer just waits
                              for its turn.
                            type: boolean
                        required:
                        - pod
                        - since
                        - deaths
                        type: object
                      type: array
                  required:
                  - name
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              placement:
                description: The state of the first twelve models, each with the ends of the names of the pods where it
                  is in that state.
                type: string
              placedAt:
                description: When `models` last changed. Parking and waking alone change it at most once in five seconds.
                format: date-time
                type: string
              replicas:
                description: The number of pods.
                type: integer
              readyReplicas:
                description: The number of pods that take requests.
                type: integer
              updatedReplicas:
                description: The number of pods that serve the wanted revision.
                type: integer
              ready:
                description: Ready and wanted replicas, as in 2/3.
                type: string
              selector:
                description: The label selector of the pods, for autoscalers.
                type: string
              pods:
                description: The pods that are not terminating.
                items:
                  description: What one pod is doing.
                  properties:
                    name:
                      description: The pod's name.
                      type: string
                    phase:
                      description: The server's phase, or else Pending, Unschedulable, Starting, Failing or Unreachable.
                        Others may be added.
                      type: string
                    ready:
                      description: Whether the Service sends requests to the pod.
                      type: boolean
                    revision:
                      description: The revision that the pod serves.
                      type: string
                    model:
                      description: That revision's source.
                      type: string
                    progress:
                      description: The progress of the pod's download, in steps of 10%.
                      type: string
                    switch:
                      description: A pod's move to the wanted revision, while it lasts.
                      properties:
                        attempt:
                          description: The attempt that the switch belongs to.
                          type: integer
                        since:
                          description: When the switch began. rollout.switchTimeout counts from here.
                          format: date-time
                          type: string
                        deaths:
                          description: How often the container had exited by then. Unset if the pod served no model when
                            the switch began.
                          type: integer
                      required:
                      - attempt
                      - since
                      type: object
                  required:
                  - name
                  - phase
                  - ready
                  type: object
                type: array
              routing:
                description: The router, and scaling to zero.
                properties:
                  readyReplicas:
                    description: The number of router pods that take requests.
                    type: integer
                  atZero:
                    description: The server pods were removed because no request came.
                    type: boolean
                  since:
                    description: When `atZero` last changed, or else when the Service began to send requests to the router.
                    format: date-time
                    type: string
                  failure:
                    description: Why the pods went though the wanted revision had not passed. An edit clears it, as does
                      a request if it is transient.
                    properties:
                      revision:
                        description: None if the request to switch could not even be read.
                        type: string
                      attempt:
                        type: integer
                      reason:
                        description: One CamelCase word, such as ModelNotFound, BadWeights or CheckFailed.
                        type: string
                      message:
                        description: The cause, in a sentence for the user.
                        type: string
                      transient:
                        description: The fault may go away, as when the hub is unreachable, so the server keeps trying
                          by itself.
                        type: boolean
                    required:
                    - reason
                    - message
                    type: object
                type: object
              wanted:
                description: The revision that the spec asks for. Responses carry its id as system_fingerprint. Unset
                  with a list.
                properties:
                  id:
                    type: string
                  source:
                    type: string
                  commit:
                    description: The hub commit that the source resolved to.
                    type: string
                  adapterCommits:
                    description: The commit of each adapter that was downloaded, by the adapter's name.
                    type: object
                    additionalProperties:
                      type: string
                required:
                - id
                - source
                type: object
              lastGood:
                description: The revision and pod template that all running replicas last passed, and return to after
                  a failure.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              previous:
                description: The source and aliases of the revision that was good before lastGood. These names still answer.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              vectorSpace:
                description: A fingerprint of the last good embedding model. A switch to another needs rollout.allowEmbeddingChange.
                type: string
              capabilities:
                description: What the last good revision offers, such as chat. A switch that loses some of it gets a Warning
                  Event.
                items:
                  type: string
                type: array
              nextTemplate:
                description: The wanted pod template, while it is not the last good one.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              upgrading:
                description: The pods are moving to the chart's new server image or defaults, and other ModelServers wait
                  their turn.
                type: boolean
              room:
                description: How many pods the cluster had room for, if that was fewer than wanted.
                type: integer
              failure:
                description: Why the wanted revision was given up. Any edit clears it, except one of `replicas`, `rollout.paused`,
                  `router`, `scaleToZero` or `sharing`.
                properties:
                  revision:
                    description: None if the request to switch could not even be read.
                    type: string
                  attempt:
                    type: integer
                  reason:
                    description: One CamelCase word, such as ModelNotFound, BadWeights or CheckFailed.
                    type: string
                  message:
                    description: The cause, in a sentence for the user.
                    type: string
                  transient:
                    description: The fault may go away, as when the hub is unreachable, so the server keeps trying by
                      itself.
                    type: boolean
                required:
                - reason
                - message
                type: object
              attempt:
                description: Goes up with each such edit and each failure. Pods echo it to confirm their latest assignment.
                type: integer
              specHash:
                description: A hash of what the current attempt asks for, by which the next edit is noticed.
                type: string
              lastEvents:
                description: By pod, the time of its latest event that has been posted as an Event of the ModelServer.
                type: object
                additionalProperties:
                  type: string
            type: object
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
          message: 'the name is also a Service''s: at most 63 of a-z, 0-9 and ''-'', starting with a letter'
