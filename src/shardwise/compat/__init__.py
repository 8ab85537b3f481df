"""Every use of transformers' private or changing interfaces. A new version breaks here first."""

from shardwise.compat.aliases import *
from shardwise.compat.attention import *
from shardwise.compat.building import *
from shardwise.compat.decoding import *
from shardwise.compat.edits import *
from shardwise.compat.experts import *
from shardwise.compat.hub import *
from shardwise.compat.keys import *
from shardwise.compat.patching import *
from shardwise.compat.shrinking import *
