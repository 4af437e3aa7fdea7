package handshake

import (
	"slices"

	"github.com/verbline/verbline/rdma"
)

// localSites lists the ports that can connect by hand. Only the first call waits for
// the devices: the Host keeps the answer, and refreshes it in the background.
func (s *Side) localSites() []rdma.LocalSite {
	// Whatever is wrong with the ports, Unable or the listener reports it.
	sites, _ := s.Host.Sites(s.Options.Selector, s.ByHand)
	return slices.DeleteFunc(sites, func(site rdma.LocalSite) bool { return !s.allows(site.GID) })
}
