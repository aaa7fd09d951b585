"""`tailrace run` puts this folder first on Python's path, where its module outranks an installed LMDeploy."""
