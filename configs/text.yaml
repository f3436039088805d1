# The default recipe, for a config of your own to extend. It sizes itself to the text.
run:
  recipe: auto
