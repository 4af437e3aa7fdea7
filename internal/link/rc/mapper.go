package rc

import (
	"context"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/rdma"
)

// A Mapper makes the mappings of a [buffer.Pool], such that a link on Host can
// register them within its budget.
type Mapper struct{ Host *rdma.Host }

// Map implements [buffer.Mapper].
func (m Mapper) Map(n int) (buffer.Mapping, error) {
	memory, err := m.Host.Map(n)
	if err != nil {
		return nil, err
	}
	return memory, nil
}

// Adopt implements [buffer.Mapper].
func (m Mapper) Adopt(bytes []byte, readOnly bool) buffer.Mapping {
	return m.Host.Adopt(bytes, readOnly)
}

// Keep registers part's mapping with each device that the selector matches, until that is
// closed. It may take seconds, and looks at ctx only between its calls to a device.
//
// It takes effect only if commit says yes, which that must unless ctx has ended.
func (m Mapper) Keep(ctx context.Context, part buffer.Part, selector string, commit func() bool) error {
	memory, ok := part.Mapping().(*rdma.Memory)
	if !ok {
		return card.ErrGoMemory
	}
	return hooks.Keep(ctx, m.Host, memory, selector, commit)
}

// Usage counts what the budget has been asked.
func (m Mapper) Usage() card.Usage { return hooks.Usage(m.Host) }
