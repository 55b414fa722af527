apiVersion: hotseat.dev/v1alpha1
kind: ModelServer
metadata:
  name: chat
spec:
  model:
    source: org/tiny
  rollout:
    nonce: killed
    checks:
    - prompt: '0'
      expect: ''
      maxTokens: 200
    - prompt: '1'
      expect: ''
      maxTokens: 200
    - prompt: '2'
      expect: ''
      maxTokens: 200
    - prompt: '3'
      expect: ''
      maxTokens: 200
    - prompt: '4'
      expect: ''
      maxTokens: 200
    - prompt: '5'
      expect: ''
      maxTokens: 200
    - prompt: '6'
      expect: ''
      maxTokens: 200
    - prompt: '7'
      expect: ''
      maxTokens: 200
    - prompt: '8'
      expect: ''
      maxTokens: 200
    - prompt: '9'
      expect: ''
      maxTokens: 200
    - prompt: '10'
      expect: ''
      maxTokens: 200
    - prompt: '11'
      expect: ''
      maxTokens: 200
    - prompt: '12'
      expect: ''
      maxTokens: 200
    - prompt: '13'
      expect: ''
      maxTokens: 200
    - prompt: '14'
      expect: ''
      maxTokens: 200
    - prompt: '15'
      expect: ''
      maxTokens: 200
    - prompt: '16'
      expect: ''
      maxTokens: 200
    - prompt: '17'
      expect: ''
      maxTokens: 200
    - prompt: '18'
      expect: ''
      maxTokens: 200
    - prompt: '19'
      expect: ''
      maxTokens: 200
    - prompt: '20'
      expect: ''
      maxTokens: 200
    - prompt: '21'
      expect: ''
      maxTokens: 200
    - prompt: '22'
      expect: ''
      maxTokens: 200
    - prompt: '23'
      expect: ''
      maxTokens: 200
    - prompt: '24'
      expect: ''
      maxTokens: 200
    - prompt: '25'
      expect: ''
      maxTokens: 200
    - prompt: '26'
      expect: ''
      maxTokens: 200
    - prompt: '27'
      expect: ''
      maxTokens: 200
    - prompt: '28'
      expect: ''
      maxTokens: 200
    - prompt: '29'
      expect: ''
      maxTokens: 200
    - prompt: '30'
      expect: ''
      maxTokens: 200
    - prompt: '31'
      expect: ''
      maxTokens: 200
