package handshake

import (
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/rdma"
)

// A siteCache remembers the ports that can connect by hand.
type siteCache struct {
	mu      sync.Mutex
	known   []rdma.LocalSite
	learned time.Time
}

// localSites lists the ports that can connect by hand, as they were at most a
// second ago.
func (s *Side) localSites() []rdma.LocalSite {
	c := &s.sites
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.learned) > time.Second {
		// Whatever is wrong with the ports, Unable or the listener reports it.
		sites, _ := s.Host.Sites(s.Options.Selector, s.ByHand)
		c.known = slices.DeleteFunc(sites, func(site rdma.LocalSite) bool { return !s.allows(site.GID) })
		c.learned = time.Now()
	}
	return c.known
}
