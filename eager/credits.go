package eager

import (
	"errors"
	"fmt"
)

// Limits on slots, which both sides must share.
const (
	// MaxSlots is the most receives that a side may have announced at once.
	MaxSlots = 64

	// SlotUnit is the unit in which credits state a slot's size.
	SlotUnit = 128
)

// A Stamp is what every frame says about its sender's receive slots.
type Stamp struct {
	Credits uint8 // ordinary credits ever given, modulo 256
	Grants  bool  // flips each time the grant credit is returned
	Size    uint8 // each slot newly announced holds at least this many SlotUnits
}

// Credits is the credit state of one queue pair, in both directions.
//
// Each direction has ordinary credits and one grant credit. A grant is a frame
// that exists only to return credits; every other frame spends an ordinary one.
// Because a grant has a slot of its own and is never answered, two sides that
// have both run out can always restart each other, and then fall silent.
type Credits struct {
	// Outbound: the peer's slots.
	heard      Stamp
	ordinary   uint8
	grantSpent bool
	sizes      [MaxSlots]uint8 // a ring, in the order the peer posted them
	head       uint8
	flush      uint8 // frames still owed to a recall

	// Inbound: our slots.
	told      Stamp
	offered   uint8 // ordinary credits given and not yet seen spent
	grantOwed bool
	fresh     uint8 // posted and not yet announced
	freshSize uint8
	minSize   uint8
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

// Room returns the size of the slot that the next frame will land in, or 0 if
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
	if c.flush > 0 {
		c.flush--
	}

	if c.fresh > 0 {
		if c.grantOwed {
			c.grantOwed, c.told.Grants = false, !c.told.Grants
			c.fresh--
		}
		c.told.Credits += c.fresh
		c.told.Size = c.freshSize
		c.offered += c.fresh
		c.fresh = 0
	}
	return c.told
}

// Arrived accounts for one incoming frame. An error means that the peer broke
// the rules.
func (c *Credits) Arrived(grant bool, s Stamp) error {
	added := int(s.Credits - c.heard.Credits)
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
	if s.Grants != c.heard.Grants {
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
	c.heard = s
	return nil
}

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
	if units := uint8(size / SlotUnit); c.fresh == 0 || units < c.freshSize {
		c.freshSize = units
	}
	c.fresh++
}

// posted returns how many receives are posted and not known to be used.
func (c *Credits) posted() int {
	if c.grantOwed {
		return int(c.offered + c.fresh)
	}
	return int(c.offered+c.fresh) + 1
}

// Wants reports whether to post another receive, for a side that aims to keep
// the given number of them. It must be obeyed when that number is the one the
// side started with. A grant's slot is replaced whatever the number.
func (c *Credits) Wants(slots int) bool {
	return c.posted() < slots || c.grantOwed && c.fresh == 0
}

// Recalled records that the peer wants back the slots it has announced. A
// posted receive cannot be withdrawn, so they are used up, by empty frames if
// need be.
func (c *Credits) Recalled() { c.flush = uint8(c.held()) }

// Owes reports whether the credits alone may make [Next] ask for a frame.
func (c *Credits) Owes() bool { return c.flush > 0 || c.grantDue() }

// grantDue waits until the peer has fewer credits than we could give it. Any
// sooner, and a pingpong would pay for grants that its replies make needless;
// any later, and a stream would stall for a round trip.
func (c *Credits) grantDue() bool {
	spare := int(c.fresh)
	if c.grantOwed {
		spare--
	}
	return !c.grantSpent && spare > int(c.offered)
}
