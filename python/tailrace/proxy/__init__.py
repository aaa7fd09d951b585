"""Many servers behind one address: LMDeploy's proxy, and replicas on Ray Serve."""
