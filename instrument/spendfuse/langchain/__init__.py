"""The only code that hooks LangChain: the run tree, models, embeddings and retrievers."""
