package wire

// The feature QueuedOffers adds these modes to the items of messages.
const (
	Queued   = 2 // A Begin makes an offer that other messages may follow before its body.
	Declined = 2 // A Place says that the body is not wanted.
	OfOffer  = 1 // A Body belongs to the newest Settle that promised one.
)

// The modes of a Settle. A body follows the first three.
const (
	Asked     = 0 // A Place has asked for the body.
	Pushed    = 1 // No Place has come, and the body takes its share of the quota.
	Forced    = 2 // No Place has come, and the sender is closing.
	Withdrawn = 3 // The sender has given up on the message.
	Dropped   = 4 // A Place has declined the body.
)

const (
	// MaxOffers bounds the queued offers that have not been settled.
	MaxOffers = 64

	// MaxForced bounds the bodies that one side ever forces on the other, in bytes.
	MaxForced = 8 << 20
)
