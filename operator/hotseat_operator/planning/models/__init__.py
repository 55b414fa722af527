"""The rollout of each entry of spec.models. The modules beside this package roll out the pods and their template."""
