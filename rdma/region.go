package rdma

import (
	"fmt"
	"math/bits"
	"unsafe"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/verbs"
)

// A region is memory of the library's own that is mapped, registered, and counted in
// the budget.
type region struct {
	dev     *device
	mem     []byte
	raw     verbs.Region
	account account
}

// relaxed is for memory that is read only after a completion, and whose bytes the device
// writes at most once between two. It lets the host's PCIe bridges reorder the writes,
// which some need to reach the card's bandwidth. A window is not such memory: one Put may
// overwrite another, and the application may watch its bytes.
const relaxed = verbs.RelaxedOrdering

// register drops relaxed from access where the libraries or the kernel refuse it.
func (d *device) register(mem []byte, access verbs.Access) (verbs.Region, error) {
	if d.lacks(card.RelaxedOrdering) {
		access &^= relaxed
	}
	raw, err := d.raw.Register(mem, access)
	if refusal := err; access&relaxed != 0 && isUnsupported(refusal) {
		raw, err = d.raw.Register(mem, access&^relaxed)
		if err == nil {
			d.giveUp(card.RelaxedOrdering, "register memory with relaxed ordering", refusal)
		}
	}
	if err == nil {
		d.host.budget.registrations.Add(1)
	}
	return raw, err
}

// newRegion maps and registers between least and most bytes: the largest power of two that
// the budget and the kernel allow. The caller holds b.mu, which is let go meanwhile, and a
// reference to dev.
func (b *budget) newRegion(dev *device, least, most int, access verbs.Access, on account) (region, error) {
	least = 1 << bits.Len(uint(max(least, pages.Size)-1)) // The kernel counts whole pages.
	room := b.makeRoom(int64(least), on)
	if room < int64(least) {
		if on == ownLoans {
			b.pressure.refused(true)
			return region{}, ErrNoLoan
		}
		return region{}, b.refuse(int64(least), nil)
	}

	n := least
	for 2*n <= most && int64(2*n) <= room {
		n *= 2
	}
	for ; ; n /= 2 {
		r := region{dev: dev, account: on}
		var err error
		b.book(int64(n), on)
		b.unlocked(&b.registering, func() { err = r.register(n, access) })
		if err == nil {
			return r, nil
		}
		b.book(-int64(n), on)
		if n == least {
			err = b.kernelRefused(dev.name, int64(n), on, err)
			if on == ownLoans {
				err = fmt.Errorf("%w: %w", ErrNoLoan, err)
			}
			return region{}, err
		}
	}
}

func (r *region) register(n int, access verbs.Access) (err error) {
	r.mem, err = pages.Map(n)
	if err != nil {
		return err
	}
	r.raw, err = r.dev.register(r.mem, access)
	if err != nil {
		pages.Unmap(r.mem)
		return err
	}
	r.dev.retain()
	return nil
}

// dropRegions undoes newRegion. The caller holds b.mu, which is let go meanwhile.
func (b *budget) dropRegions(regions ...region) {
	b.unlocked(&b.unpinning, func() {
		for _, r := range regions {
			// Should this fail, the device keeps the pages that it has, and unmapping
			// still puts them out of the process's reach.
			_ = r.raw.Close()
			pages.Unmap(r.mem)
		}
	})
	for _, r := range regions {
		b.book(-int64(len(r.mem)), r.account)
		r.dev.release()
	}
	b.unpinned.Broadcast()
}

// close is dropRegions for a caller that holds no lock.
func (r *region) close() {
	b := &r.dev.host.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.dropRegions(*r)
}

// pagesOf returns the size of the pages that mem touches, which is what the
// kernel counts.
func pagesOf(mem []byte) int64 {
	page := int64(pages.Size)
	return (int64(addressOf(mem))%page + int64(len(mem)) + page - 1) / page * page
}

func addressOf(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }
