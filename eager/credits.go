package eager

import (
	"errors"
	"fmt"
)

// Both sides must agree on these limits. A slot is the memory of one posted receive.
const (
	// MaxSlots is the most receives that a side may have announced at once.
	MaxSlots = 64

	// SlotUnit is the unit in which credits state a slot's size.
	SlotUnit = 128
)

// A Stamp is what every frame says about its sender's receive slots.
type Stamp struct {
	Credits uint8 // Credits counts the ordinary credits ever given, modulo 256.
	Grants  bool  // Grants flips each time the grant credit is returned.
	Size    uint8 // Size is the least size of each newly announced slot, in SlotUnits.
}

// Credits is the credit state of one queue pair, in both directions. A credit is
// permission to post one SEND, backed by a receive that the peer has posted.
//
// Each direction has ordinary credits and one grant credit. A grant is a frame
// that exists only to return credits; every other frame spends an ordinary one.
// Because a grant has a slot of its own and is never answered, two sides that
// have both run out can always restart each other, and then fall silent.
type Credits struct {
	// These describe the peer's slots.
	lastReceived Stamp
	ordinary     uint8           // We hold this many ordinary credits.
	grantSpent   bool            // We have sent a grant, and its credit has not come back.
	sizes        [MaxSlots]uint8 // This ring holds the slots' sizes, in the order they were posted.
	head         uint8           // The next frame takes the slot at this index of sizes.
	recalled     uint8           // We must send this many more frames to use up recalled slots.

	// These describe our slots.
	lastSent        Stamp
	offered         uint8 // We have given this many ordinary credits, and not yet seen them spent.
	grantOwed       bool  // A grant has arrived, and we have not returned its credit.
	unannounced     uint8 // This many slots are posted and not yet announced.
	unannouncedSize uint8 // The smallest of those has this size, in SlotUnits.
	paused          bool  // An Update has arrived since we last announced any.
	minSize         uint8 // No slot may be smaller than this, in SlotUnits.
}

// NewCredits returns the state in which both sides start, each having posted
// the same number of slots of the same size. No later slot may be smaller.
func NewCredits(slots, size int) Credits {
	c := Credits{ordinary: uint8(slots - 1), offered: uint8(slots - 1), minSize: uint8(size / SlotUnit)}
	for i := range slots {
		c.sizes[i] = c.minSize
	}
	return c
}

// Room returns the size of the slot that the next frame will arrive in, or 0 if
// there is no ordinary credit.
func (c *Credits) Room() int {
	if c.ordinary == 0 {
		return 0
	}
	return int(c.sizes[c.head]) * SlotUnit
}

// Spend accounts for one outgoing frame, which [Next] must have allowed.
func (c *Credits) Spend(grant bool) Stamp {
	if grant {
		c.grantSpent = true
	} else {
		c.ordinary--
	}
	c.head = (c.head + 1) % MaxSlots
	if c.recalled > 0 {
		c.recalled--
	}

	if c.unannounced > 0 {
		if c.grantOwed {
			c.grantOwed, c.lastSent.Grants = false, !c.lastSent.Grants
			c.unannounced--
		}
		c.lastSent.Credits += c.unannounced
		c.lastSent.Size = c.unannouncedSize
		c.offered += c.unannounced
		c.unannounced, c.paused = 0, false
	}
	return c.lastSent
}

// Arrived accounts for one incoming frame. An error means that the peer broke
// the rules.
func (c *Credits) Arrived(grant bool, s Stamp) error {
	added := int(s.Credits - c.lastReceived.Credits)
	switch {
	case !grant && c.offered == 0:
		return errors.New("a frame without a credit")
	case !grant:
		c.offered--
	case c.grantOwed:
		return errors.New("a grant without the grant credit")
	case added == 0:
		return errors.New("a grant that gives no credit")
	default:
		c.grantOwed = true
	}

	held, slots := c.held(), added
	if s.Grants != c.lastReceived.Grants {
		if !c.grantSpent {
			return errors.New("a grant credit that was never spent")
		}
		c.grantSpent = false
		slots++
	}
	if slots > 0 && (held+slots > MaxSlots || s.Size < c.minSize) {
		return fmt.Errorf("credits for %d slots of %d bytes", held+slots, int(s.Size)*SlotUnit)
	}
	for i := range uint(slots) {
		c.sizes[(uint(c.head)+uint(held)+i)%MaxSlots] = s.Size
	}
	c.ordinary += uint8(added)
	c.lastReceived = s
	return nil
}

// Paused records that the frame which has just arrived was an [Update]. The peer had
// nothing else to send, so the credit that it spent does not hasten a grant. Otherwise each
// request after a pause would get a grant just before its reply.
func (c *Credits) Paused() { c.paused = true }

// held counts the peer's slots that we know of and have not used.
func (c *Credits) held() int {
	if c.grantSpent {
		return int(c.ordinary)
	}
	return int(c.ordinary) + 1
}

// Posted records a new receive. It must reach the device before the next frame
// does.
func (c *Credits) Posted(size int) {
	// One size stands for all the slots that a frame announces. Understating
	// is safe, and wastes room only while a loan begins or ends.
	if units := uint8(size / SlotUnit); c.unannounced == 0 || units < c.unannouncedSize {
		c.unannouncedSize = units
	}
	c.unannounced++
}

// posted returns how many receives are posted and not known to be used.
func (c *Credits) posted() int {
	if c.grantOwed {
		return int(c.offered + c.unannounced)
	}
	return int(c.offered+c.unannounced) + 1
}

// Wants reports whether to post another receive, for a side that aims to keep
// slots of them posted. While slots is the number that the side started with, the
// caller must do as Wants says. A grant's slot is replaced whatever the number.
func (c *Credits) Wants(slots int) bool {
	return c.posted() < slots || c.grantOwed && c.unannounced == 0
}

// Recalled records that the peer wants back the slots it has announced. A
// posted receive cannot be withdrawn, so they are used up, by empty frames if
// need be.
func (c *Credits) Recalled() { c.recalled = uint8(c.held()) }

// Owes reports whether the credits alone may make [Next] ask for a frame.
func (c *Credits) Owes() bool { return c.recalled > 0 || c.grantDue() }

// grantDue reports whether to send a grant, which is once the peer has fewer credits
// than we could give it. Any sooner, and a pingpong would pay for grants that its
// replies make needless; any later, and a stream would stall for a round trip.
func (c *Credits) grantDue() bool {
	spare := int(c.unannounced)
	if c.grantOwed {
		spare--
	}
	if c.paused && c.offered > 0 { // A peer with no credit must get its grant in any case.
		spare--
	}
	return !c.grantSpent && spare > int(c.offered)
}
