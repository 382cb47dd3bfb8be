from ata_integrations.llama_index import ATA


def generate_text(llm, **keywords):
    if isinstance(llm, ATA):
        return llm.complete("Hello", **keywords).text
    reply = llm.invoke("Hello", **keywords)
    return reply if isinstance(reply, str) else reply.text
