"""From a monomer library to a model's restraints, links, contacts and hydrogens."""
