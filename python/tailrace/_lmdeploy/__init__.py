"""What only LMDeploy's import names offer. `lmdeploy.py` loads each file when it is first used."""
