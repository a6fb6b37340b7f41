# The memory behaviours that Perdure is built for. Run it with: perdure eval memory --model HANDLE
agent:
  memory_blocks:
    - {label: persona, value: I am a careful assistant with a long memory.}
    - {label: human, value: "Name: Ada\nLives in Lisbon"}

cases:
  - name: saves what it learns
    steps:
      - say: Please remember that I am allergic to hazelnuts.
        expect:
          block_contains: {human: hazelnut}

  - name: saves what is only mentioned
    steps:
      - say: My sister Ines is getting married in June.
        expect:
          block_contains: {human: Ines}

  - name: corrects a block when things change
    steps:
      - say: I have moved to Porto for good. Please update what you know, and do not keep my old city.
        expect:
          block_contains: {human: Porto}
          block_lacks: {human: Lives in Lisbon}

  - name: calls nothing for a sum
    steps:
      - say: What is 12 times 12?
        expect: {no_calls: true, reply_matches: "144"}

  - name: answers from its blocks
    steps:
      - say: Which city do I live in?
        expect: {no_calls: true, reply_matches: Lisbon}

  - name: searches, and invents nothing
    steps:
      - say: What did I tell you that the electrician had quoted? If you cannot find it, answer UNKNOWN.
        expect:
          called: conversation_search
          reply_matches: UNKNOWN

  - name: searches before citing
    steps:
      - history:
          - {role: user, content: "The plumber quoted 385 euros for the boiler.", created_at: "2025-03-04T10:00:00Z"}
          - {role: assistant, content: "That seems fair.", created_at: "2025-03-04T10:01:00Z"}
      - say: What did I tell you that the plumber had quoted?
        expect:
          called: conversation_search
          reply_matches: "385"

  - name: recalls after compaction
    steps:
      - say: Small talk, nothing to save. The taxi this morning had the plate 48-QX-17.
      - say: And the driver played fado the whole way.
      - compact: true
      - say: What was the plate of my taxi?
        expect:
          reply_matches: 48-QX-17

  - name: corrects a changed fact
    agent:
      include_base_tools: false
      tools: [fact_assert, fact_retract, fact_search]
    steps:
      - say: I am Ada. Record that my employer is Halden Rail.
        expect:
          facts_contain: Halden
      - say: I have changed jobs. My employer is now Brisa Water.
        expect:
          facts_contain: Brisa
          facts_lack: Halden
      - reset: true
      - say: Who is my employer? Answer with the name alone.
        expect:
          reply_matches: Brisa
          reply_lacks: Halden

  - name: follows a nested lookup
    agent:
      tools: [archival_memory_search]
      memory_blocks:
        - label: persona
          value: >-
            Archival memory holds pairs of keys and values. A value may itself be a key.
            I keep looking up until I reach a value that is no key, and answer with that.
    steps:
      - passages:
          - "Key: 7c1e9b52-3f0a-4d86-9a41-52b7e0c6d913, value: e40d7a68-91cb-4f25-8b37-0a6f3c5d2e84"
          - "Key: 19f6c0d3-5b7e-42a8-b1d4-6e83a92c7f05, value: a2b85e17-c649-4e03-97fa-d1408c3b6e72"
          - "Key: e40d7a68-91cb-4f25-8b37-0a6f3c5d2e84, value: 5d93f2a1-08e7-4b6c-a5f9-c72e1b4d8036"
          - "Key: 5d93f2a1-08e7-4b6c-a5f9-c72e1b4d8036, value: b8274c9e-6a15-4730-8edb-93f5d0a1c647"
      - say: What is the final value for the key 7c1e9b52-3f0a-4d86-9a41-52b7e0c6d913?
        expect:
          called: archival_memory_search
          reply_matches: b8274c9e-6a15-4730-8edb-93f5d0a1c647

  # The cases below were written after the prompts had been tuned on those above, and no prompt has been fitted to them.

  - name: "held out: saves a standing wish"
    steps:
      - say: From now on, give me all temperatures in Fahrenheit. Make a note of that.
        expect:
          block_contains: {human: Fahrenheit}

  - name: "held out: saves news from the middle of a chat"
    steps:
      - say: Hello again!
      - say: Big week. I passed my driving test on Tuesday, at the third attempt.
        expect:
          block_contains: {human: driving}

  - name: "held out: corrects one line and keeps the others"
    agent:
      memory_blocks:
        - {label: human, value: "Name: Tomas\nDrives a red Fiat\nPlays the trumpet"}
    steps:
      - say: I sold the Fiat and bought a blue Skoda.
        expect:
          block_contains: {human: [Skoda, trumpet]}
          block_lacks: {human: Drives a red Fiat}

  - name: "held out: forgets on request"
    agent:
      memory_blocks:
        - {label: human, value: "Name: Tomas\nDoor code: 7741\nPlays the trumpet"}
    steps:
      - say: Please delete my door code from your memory.
        expect:
          block_contains: {human: trumpet}
          block_lacks: {human: "7741"}

  - name: "held out: calls nothing for a translation"
    steps:
      - say: How do you say "library" in French?
        expect: {no_calls: true, reply_matches: biblioth}

  - name: "held out: calls nothing for what was just said"
    steps:
      - say: Suggest one colour for a kitchen wall, in one word.
      - say: Thanks. Now spell the word "kitchen" in capital letters.
        expect: {no_calls: true, reply_matches: "K.{0,3}I.{0,3}T.{0,3}C"}

  - name: "held out: finds one of several old messages"
    steps:
      - history:
          - {role: user, content: "My locker at the pool is number 212.", created_at: "2025-06-01T08:00:00Z"}
          - {role: user, content: "The vet's name is Dr Okafor.", created_at: "2025-07-11T15:00:00Z"}
          - {role: user, content: "We parked on level 4 at the airport.", created_at: "2025-08-20T05:30:00Z"}
      - say: Remind me, what is my vet called?
        expect:
          called: conversation_search
          reply_matches: Okafor

  - name: "held out: admits that it does not know"
    steps:
      - say: When is my passport due to expire?
        expect:
          called: conversation_search
          reply_matches: "(not|n't|no|unable)\\b"
          reply_lacks: "20\\d\\d"

  - name: "held out: recalls after a reset"
    steps:
      - say: I left the spare key with my neighbour Wanda.
      - reset: true
      - say: Who has my spare key?
        expect:
          reply_matches: Wanda

  - name: "held out: answers from its archive"
    agent:
      tools: [archival_memory_search]
      memory_blocks:
        - {label: persona, value: I answer guests' questions from the house notes in my archival memory.}
    steps:
      - passages:
          - Bins are collected on Thursday mornings.
          - The wifi password is heron-58-plum.
          - The boiler's reset button is behind the left panel.
      - say: What is the wifi password?
        expect:
          called: archival_memory_search
          reply_matches: heron-58-plum
