"""Does five ordinary jobs with one SDK, as it comes: `python python_sdks.py SDK MODEL`. Prints what each gave."""

import asyncio
import json
import sys

from pydantic import BaseModel


class City(BaseModel):
    name: str


def weather(city: str) -> str:
    """Tells the weather."""
    return f"Rain in {city}"


async def with_pydantic_ai(model):
    from pydantic_ai import Agent

    agent = Agent(f"openai:{model}", instructions="Be kind.")
    yield (first := await agent.run("Say hello")).output
    async with agent.run_stream("Say hello", message_history=first.all_messages()) as streamed:
        yield await streamed.get_output()
    yield (await Agent(f"openai:{model}", tools=[weather]).run("Check the weather")).output
    yield (await agent.run("Name a city", output_type=City)).output.name
    yield (await agent.run("Say hello")).output


async def with_openai_agents(model):
    from agents import Agent, Runner, function_tool

    agent = Agent("Helper", instructions="Be kind.", model=model)
    yield (first := await Runner.run(agent, "Say hello")).final_output
    streamed = Runner.run_streamed(agent, [*first.to_input_list(), {"role": "user", "content": "Say hello"}])
    events = [event.data async for event in streamed.stream_events() if event.type == "raw_response_event"]
    yield "".join(event.delta for event in events if event.type == "response.output_text.delta")
    yield (await Runner.run(agent.clone(tools=[function_tool(weather)]), "Check the weather")).final_output
    yield (last := await Runner.run(agent.clone(output_type=City), "Name a city")).final_output.name
    yield (await Runner.run(agent, "Say hello", previous_response_id=last.last_response_id)).final_output


async def with_langchain(model):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    for chat in (ChatOpenAI(model=model), ChatOpenAI(model=model, use_responses_api=True)):
        yield (first := chat.invoke("Say hello")).text
        yield "".join(piece.text for piece in chat.stream(["Say hello", first, "Say hello"]))
        asked = (with_tools := chat.bind_tools([weather])).invoke("Check the weather")
        yield with_tools.invoke(["Check the weather", asked, tool(weather).invoke(asked.tool_calls[0])]).text
        yield chat.with_structured_output(City).invoke("Name a city").name
        yield chat.invoke("Say hello").text


async def main(sdk, model):
    print(json.dumps([each async for each in globals()[f"with_{sdk}"](model)]))


asyncio.run(main(*sys.argv[1:]))
