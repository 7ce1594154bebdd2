"""An update: from a manifest to the weights in every worker. Both ends of the protocol are here."""
