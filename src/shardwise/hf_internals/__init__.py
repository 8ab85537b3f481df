"""Every use of transformers' private or changing interfaces. A new version breaks here first."""

from shardwise.hf_internals.aliases import *
from shardwise.hf_internals.attention import *
from shardwise.hf_internals.building import *
from shardwise.hf_internals.decoding import *
from shardwise.hf_internals.edits import *
from shardwise.hf_internals.experts import *
from shardwise.hf_internals.hub import *
from shardwise.hf_internals.keys import *
from shardwise.hf_internals.recurrent import *
from shardwise.hf_internals.rotary import *
from shardwise.hf_internals.shrinking import *
from shardwise.hf_internals.tokenizer import *
from shardwise.hf_internals.wrappers import *
