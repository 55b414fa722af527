# A model for agents. A revision that cannot call the tool never gets traffic.
apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: tools
spec:
  model:
    source: HuggingFaceTB/SmolLM2-1.7B-Instruct
  resources:
    limits:
      memory: 8Gi
  rollout:
    checks:
      - messages: [{role: user, content: "What is the weather in Oslo?"}]
        tools:
          - type: function
            function:
              name: get_weather
              description: Gives the current weather in a city.
              parameters: {type: object, properties: {city: {type: string}}, required: [city]}
        expectCall: {name: get_weather, arguments: {city: Oslo}}
        maxTokens: 100
