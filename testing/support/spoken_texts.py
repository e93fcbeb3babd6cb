"""Texts for a voice to read aloud."""

SENTENCE = "The children are playing in the garden today."
OTHER = "Please open the window in the morning."
STORY = (
    "The morning train left the station before the sun had risen over the hills. A farmer walked along the river with "
    "his old brown dog, looking for the sheep that had wandered away during the storm. Nobody in the village had seen "
    "them since Tuesday. The baker opened her shop early and the smell of fresh bread filled the narrow street. "
    "Children ran past the window on their way to school, shouting and laughing as they went. In the harbor the "
    "fishing boats were coming home with their nets full of silver fish, and the gulls followed them all the way to "
    "the shore. The mayor stood on the steps of the town hall and read a long letter from the king. He said that a new "
    "bridge would be built across the valley before the end of next summer. Some people cheered while others worried "
    "about the price of the stone. An old woman selling apples said that she had heard the same promise when she was "
    "a girl. By noon the clouds had gathered again and a cold wind blew from the north."
)
